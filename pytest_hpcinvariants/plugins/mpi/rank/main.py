"""The script that each rank of a pool runs: pytest, started as the controller was.

It imports nothing of ours, because pytest wants to be the first to import its plugins.
"""

import gc
import json
import os
import sys
import traceback

if __name__ == "__main__":
    descriptor = int(os.environ["HPCINVARIANTS_RANK"].split(",")[0])
    briefing = json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    sys.path[:], sys.argv[:] = briefing["sys_path"], briefing["sys_argv"]
    exit_at_once = os._exit  # the plugin replaces it, to report the user's calls
    gc.disable()  # until pytest is loaded, which makes no garbage; see PoolRank
    try:
        import pytest

        code = int(pytest.main(briefing["arguments"]))
    except BaseException:
        traceback.print_exc()
        code = 1
    if code:
        # A normal exit would wait in MPI_Finalize for ranks that are not coming.
        exit_at_once(code)

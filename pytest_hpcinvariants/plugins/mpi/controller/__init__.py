"""What runs in the pytest that the user started.

collecting    waits for the first test on ranks, and only then loads the rest
plugin        takes each such test over from pytest, and reports one result for it
pools         which pool a test gets, and when pools start and end
pool          talks to the ranks of one pool; what they say of a test is an `attempt`
merging       makes pytest's reports from an attempt, which `rendering` lays out
"""

"""Follows the tutorial as a reader would, and compares what it shows with what pytest prints.

A `py` block is a file, named by its first line. A `diff` block is an edit to one. A `console` block
is a command, with what is typed at the debugger's prompt, and its output. There `...` stands for
any lines, or within a line for any text.
"""

import re
import shlex
from pathlib import Path

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"
BLOCK = re.compile(r"^```(py|diff|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PROMPT = re.compile(r"\(Pdb\) ")
# Only some versions of Python and pytest underline the expression that raised.
CARETS = re.compile(r"^ +\^+\n", re.MULTILINE)


def save(project, block):
    project.write({block.splitlines()[0].removeprefix("# "): block})


def edit(project, block):
    heading, *lines = block.splitlines(keepends=True)
    path = project.folder / heading.removeprefix("--- ").strip()
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def shows(shown, printed):
    def pattern(line):
        if line == "...":
            return r"(?:.*\n)*?"
        return ".*".join(map(re.escape, line.split("..."))) + r" *\n"

    return re.fullmatch("".join(map(pattern, shown.splitlines())), printed) is not None


def run(project, block):
    command, shown = block.split("\n", 1)
    typed = [part.partition("\n")[0] + "\n" for part in PROMPT.split(shown)[1:]]
    arguments = shlex.split(command.removeprefix("$ pytest"))
    printed = project.run(*arguments, typed="".join(typed), env={"COLUMNS": "80"}).output
    # A pipe, unlike a terminal, does not echo what is typed.
    printed = PROMPT.sub(lambda prompt: prompt[0] + typed.pop(0), printed)
    assert shows(shown, CARETS.sub("", printed)), command


def test_only_dots_stand_for_other_output():
    printed = "F\nrank 2 failed:\n1 failed in 0.3s\n"
    assert shows("...\nrank 2 failed:\n1 failed in ...\n", printed)
    assert not shows("...\nrank 1 failed:\n...\n", printed)
    assert not shows("F\n1 failed in ...\n", printed)


def test_each_command_prints_what_the_tutorial_shows(make_project):
    project = make_project({})
    steps = BLOCK.findall(TUTORIAL.read_text())
    for language, block in steps:
        {"py": save, "diff": edit, "console": run}[language](project, block)
    assert [language for language, _ in steps].count("console") >= 8

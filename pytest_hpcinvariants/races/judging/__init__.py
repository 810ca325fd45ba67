"""Decides what a schedule's record means, and puts a failure into words.

`causes` finds the first thing that went wrong and is no honest timeout. `cross_check` then asks
whether that is a race, or only a test that relies on a wait not running out, for which
`statements` reads the test's source. `explaining` writes the finding.
"""

"""Deadline races in C and C++ programs, through a preloaded library."""

"""Runs functions in a child process, for work on a request's input that a thread could not stop or cap."""

"""Hooks that send a run to an experiment tracker."""

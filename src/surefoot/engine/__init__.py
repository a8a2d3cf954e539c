"""Runs workflows: claims a run, drives its machine, and carries out what the machine commands."""

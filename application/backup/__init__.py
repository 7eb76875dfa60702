"""Backs up a deployment to one file, and restores it."""

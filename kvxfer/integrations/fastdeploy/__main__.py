"""Prints the folder to put on PYTHONPATH."""

from kvxfer.integrations.fastdeploy import FOLDER

print(FOLDER)

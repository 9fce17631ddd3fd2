"""With this folder on PYTHONPATH, kvxfer is looked for there first, despite an editable install."""

import sys
from importlib.machinery import PathFinder


class PathFirst:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, path) if name.partition(".")[0] == "kvxfer" else None


sys.meta_path.insert(0, PathFirst)

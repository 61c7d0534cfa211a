"""The file chores that tests written for torch_npu leave to it."""

import os
import shutil
from pathlib import Path


class PathManager:
    DATA_DIR_AUTHORITY = 0o750
    DATA_FILE_AUTHORITY = 0o640

    @classmethod
    def make_dir_safety(cls, path: str) -> None:
        os.makedirs(path, cls.DATA_DIR_AUTHORITY, exist_ok=True)

    @classmethod
    def create_file_safety(cls, path: str) -> None:
        Path(path).touch(cls.DATA_FILE_AUTHORITY)

    @staticmethod
    def remove_path_safety(path: str) -> None:
        """Removes a folder with all in it, and refuses a symbolic link."""
        if os.path.exists(path):
            shutil.rmtree(path)

    @staticmethod
    def remove_file_safety(file: str) -> None:
        Path(file).unlink(missing_ok=True)

    @staticmethod
    def check_directory_path_readable(path: str) -> None:
        if not os.access(path, os.R_OK):
            raise RuntimeError(f"The path does not exist, or cannot be read: {path}")

    @staticmethod
    def check_directory_path_writeable(path: str) -> None:
        if not os.access(path, os.W_OK):
            raise RuntimeError(f"The path does not exist, or cannot be written: {path}")

"""The folders in which skillrack stores files for the system's current user.

They are looked up at each use, because environment variables decide them.
"""

from functools import partial

from platformdirs import user_cache_path, user_data_path, user_state_path

user_cache_folder = partial(user_cache_path, "skillrack", appauthor=False)
user_data_folder = partial(user_data_path, "skillrack", appauthor=False)
user_state_folder = partial(user_state_path, "skillrack", appauthor=False)

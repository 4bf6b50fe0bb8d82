import torch


def read_cached_rows(cached_files):
    """Return the rows of all the requested files, in their order."""
    row_indices = cached_files.get_row_indices(list(cached_files.entries))
    return torch.from_numpy(cached_files.row_file.map_rows()[row_indices])

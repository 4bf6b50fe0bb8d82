"""What the tasks on directories of files share: listing, splitting, leak checks and caching."""

"""Each row's neighbors, whose codes are stored beside its vector for searches to follow."""

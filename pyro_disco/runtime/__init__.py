"""Threads, processes, memory, files and compilation. Nothing here knows any statistics."""

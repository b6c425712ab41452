"""Arrays, launches, caches, threads, streams and graphs."""

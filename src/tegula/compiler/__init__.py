"""Python source to one typed tile IR, and the passes that all back ends share."""

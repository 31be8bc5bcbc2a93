"""The steps of the jobs: typed values in, typed values out."""

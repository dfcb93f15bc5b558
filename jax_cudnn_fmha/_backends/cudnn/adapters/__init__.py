"""Functions from backend to backend.

Each turns a problem that cuDNN refuses, gets wrong or runs slowly into one that it runs well. None
decides when it is used: that is the route's job. `Route.adapters` shows users their names.
"""

"""The methods. Each is a generator over one problem, which yields requests and returns the groups to train on.

A file holds a method's whole preset, and its variants. A preset sets control flow and loss only, so that methods
compare on equal terms.
"""

"""Methods: generators over one problem, which yield requests and return the groups to train on."""

"""On an accelerator, each attention kernel is checked and timed before a run relies on it."""

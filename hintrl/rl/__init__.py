"""The algorithm, as pure functions of arrays. `hintrl.model` has the legend of array axes."""

"""The demo's tiny model. `hintrl.data.cipher` has its task."""

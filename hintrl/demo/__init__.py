"""The demo's tiny model. `hintrl.demo.cipher` has its task."""

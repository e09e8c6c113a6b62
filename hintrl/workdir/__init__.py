"""What a run stores: its checkpoints, its identity and its metrics, with resuming and the migrations."""

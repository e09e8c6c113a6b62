"""The user's side of an episode: tools and environments, in TRL's form. `rollouts/episodes.py` plays one."""

"""Models that are TFP joint distributions: `joint_model`, and pinned joints."""

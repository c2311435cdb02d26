"""One service for each kind of model. A service turns the daemon's commands into work, a step at a time."""

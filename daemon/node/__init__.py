"""`mlxd node`: lends this Mac to models that another Mac leads."""

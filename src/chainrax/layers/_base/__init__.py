"""What all layers are built on: the base class, and how one layer holds another."""

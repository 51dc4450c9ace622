"""What the layers are built on: the base class, holding and calling, and files."""

"""The ways of counting, and the choice among them. No protobuf and no I/O."""

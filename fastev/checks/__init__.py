"""What a logged step says of a model, as plain values. No framework, protobuf or I/O."""

"""The Open Inference Protocol over gRPC. It is imported only if --grpc-port is set."""

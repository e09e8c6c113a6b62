"""What a program costs on one device, from its shapes alone: memory, traffic between devices, and seconds."""

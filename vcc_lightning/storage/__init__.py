"""What a checkpoint holds, how a class is described and built again, and every migration."""

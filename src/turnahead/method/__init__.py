"""The method as async functions over `Chat`. Nothing here knows of run directories, ports, games or paper values."""

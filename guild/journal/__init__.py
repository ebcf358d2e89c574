"""Records a handler's calls, and replays them. Nothing here knows of Redis, a run or a worker."""

# Park a car in highway-env (needs the extra `parking`).
name: parking
id: highway_env:parking-v0

# Park a car (highway-env; needs the parking extra).
name: parking
id: highway_env:parking-v0

"""`spann bench`: recall, speed, RAM, disk size and build time, compared with other systems."""

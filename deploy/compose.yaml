# A server and three sites learn MNIST's digits, two more in each of five rounds:
#     docker compose -f deploy/compose.yaml up --build
# Before another run:  docker compose -f deploy/compose.yaml down --volumes
name: dpvger-demo

x-confined: &confined
  init: true
  read_only: true
  tmpfs: [/tmp, "/cache:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-party: &party
  <<: *confined
  restart: on-failure
  networks: [study]
  depends_on:
    set-up: {condition: service_completed_successfully}

x-site: &site
  <<: *party
  build: {context: .., dockerfile: deploy/Dockerfile, target: site}
  stop_grace_period: 13h  # A stop finishes the round that is closing.
  extra_hosts: ["server:10.89.77.200"]  # Podman resolves no names on an internal network.

x-demo: &demo
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile, target: demo}
  network_mode: none
  volumes: ["hub:/data/hub", "north:/data/north", "harbour:/data/harbour", "valley:/data/valley"]

services:
  set-up:
    <<: *demo
    command: [set-up, server, "60"]
  server:
    <<: *party
    build: {context: .., dockerfile: deploy/Dockerfile, target: server}
    volumes: ["hub:/data"]
    networks: {study: {ipv4_address: 10.89.77.200}}
  north: {<<: *site, volumes: ["north:/data"]}
  harbour: {<<: *site, volumes: ["harbour:/data"]}
  valley: {<<: *site, volumes: ["valley:/data"]}
  feed:
    <<: *demo
    command: [feed]
    depends_on:
      set-up: {condition: service_completed_successfully}

networks:
  study: {internal: true, ipam: {config: [{subnet: 10.89.77.0/24}]}}

volumes: {hub: {}, north: {}, harbour: {}, valley: {}}

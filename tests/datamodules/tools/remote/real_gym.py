"""Serves NeMo Gym's own counter example on a socket that it inherits. Run it with a Python that has `nemo-gym`."""

import sys
from socket import socket
from unittest.mock import MagicMock

import uvicorn
from nemo_gym.server_utils import ServerClient
from resources_servers.example_session_state_mgmt import app

config = app.StatefulCounterResourcesServerConfig(host="127.0.0.1", port=0, entrypoint="", name="counter")
server = app.StatefulCounterResourcesServer(config=config, server_client=MagicMock(spec=ServerClient))
uvicorn.Server(uvicorn.Config(server.setup_webserver(), log_level="warning")).run([socket(fileno=int(sys.argv[1]))])

"""Envs that act on the world outside them, each in another way."""

import csv
import ctypes
import gzip
import os
import queue
import socket
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from safetensors.numpy import save_file


class Plain(gym.Env):
    """Twenty steps in which action 1 pays. A subclass changes one thing."""

    observation_space, action_space, length = spaces.Box(-1000, 1000, (1,)), spaces.Discrete(2), 20

    def begin(self):
        pass

    def see(self):
        return 0

    def pay(self, action):
        return action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin()
        return np.float32([self.see()]), {}

    def step(self, action):
        self.time += 1
        reward = float(self.pay(action))
        return np.float32([self.see()]), reward, self.time == self.length, False, {}


class Logged(Plain):
    """Leaves a line for each step, in a file that it opens anew. ``rows`` finishes up, and counts them."""

    def __init__(self, path):
        self.path = path
        self.connect()

    def connect(self):
        pass

    def log(self, line):
        with open(self.path, "a") as file:
            file.write(line)

    def pay(self, action):
        self.log(f"{action}\n")
        return action

    def rows(self):
        return len(self.path.read_text().split())


class HeldFile(Logged):
    def connect(self):
        self.sink = open(self.path, "a+")

    def log(self, line):
        self.sink.write(line)

    def rows(self):
        self.sink.close()
        return super().rows()


class Compressed(HeldFile):
    def connect(self):
        self.sink = gzip.open(self.path, "wt")

    def rows(self):
        self.sink.close()
        return len(gzip.decompress(self.path.read_bytes()).split())


class WriterAlone(Logged):
    """The file itself is out of sight, behind the writer."""

    def connect(self):
        self.writer = csv.writer(open(self.path, "w", newline=""))

    def log(self, line):
        self.writer.writerow(line.split())

    def rows(self):
        del self.writer
        return super().rows()


class Descriptor(Logged):
    def connect(self):
        self.descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT)

    def log(self, line):
        os.write(self.descriptor, line.encode())


class InC(Logged):
    """C buffers what it writes."""

    def connect(self):
        (library := ctypes.CDLL(None)).fopen.restype = ctypes.c_void_p
        self.stream = library.fopen(os.fsencode(self.path), b"w")

    def log(self, line):
        ctypes.CDLL(None).fputs(line.encode(), ctypes.c_void_p(self.stream))

    def rows(self):
        ctypes.CDLL(None).fclose(ctypes.c_void_p(self.stream))
        return super().rows()


class Database(Logged):
    def connect(self):
        self.cursor = sqlite3.connect(self.path).execute("create table steps(action)")

    def log(self, line):
        self.cursor.execute("insert into steps values (?)", (line,))

    def rows(self):
        return self.cursor.execute("select count(*) from steps").fetchone()[0]


class DatabaseAndOwnState(Database):
    def get_state(self):
        return self.time

    def set_state(self, state):
        self.time = state


class Queued(Logged):
    def connect(self):
        self.sink = queue.Queue()
        self.log = self.sink.put

    def rows(self):
        return self.sink.qsize()


class Pooled(Logged):
    def connect(self):
        self.pool = ThreadPoolExecutor(1)

    def log(self, line):
        self.pool.submit(super().log, line)

    def rows(self):
        self.pool.shutdown()
        return super().rows()


class NewThread(Logged):
    def log(self, line):
        (thread := threading.Thread(target=super().log, args=[line])).start()
        thread.join()


class Connected(Logged):
    def connect(self):
        self.near, self.far = socket.socketpair()

    def log(self, line):
        self.near.sendall(line.encode())
        super().log(self.far.recv(9).decode())


class Mapped(Logged):
    def connect(self):
        self.counts = np.asarray(np.memmap(self.path, np.int64, "w+", shape=1))

    def log(self, line):
        self.counts += 1

    def rows(self):
        return int(self.counts[0])


class Shell(Logged):
    """It makes up for a whole episode at its end."""

    def log(self, line):
        if self.time == self.length:
            subprocess.run(f"seq {self.length} >> '{self.path}'", shell=True, check=True)

    def rows(self):
        return super().rows() + self.time


class Tensors(Logged):
    """torch writes from C++, where Python sees no file being opened."""

    length = 50

    def log(self, line):
        if self.time == self.length:
            th.save(th.zeros(1), f"{self.path}{len(os.listdir(self.path.parent))}")

    def rows(self):
        return self.length * len(os.listdir(self.path.parent)) + self.time


class SavedByName(Tensors):
    def log(self, line):
        if self.time == self.length:
            save_file({"numbers": np.zeros(1)}, f"{self.path}{len(os.listdir(self.path.parent))}")


SINKS = [
    *(Logged, HeldFile, Compressed, WriterAlone, Descriptor, InC, Database, DatabaseAndOwnState),
    *(Queued, Pooled, NewThread, Connected, Mapped, Shell, Tensors),
]

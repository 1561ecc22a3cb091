// Stays connected to /ws/cache. Each connection begins with a snapshot, so nothing needs resuming.

const SIGNED_OUT = 4401;
const SHORTEST_WAIT_MS = 250;
const LONGEST_WAIT_MS = 4000;

/** `onFrame` is given each frame's text. Returns a function that disconnects for good. */
export function follow({ onFrame, onConnected }) {
  let [socket, wait, stopped] = [null, SHORTEST_WAIT_MS, false];

  function connect() {
    if (stopped) return;
    socket = new WebSocket(`${location.origin.replace("http", "ws")}/ws/cache`);
    socket.onmessage = ({ data }) => onFrame(data);
    socket.onopen = () => {
      wait = SHORTEST_WAIT_MS;
      onConnected(true);
    };
    socket.onclose = ({ code }) => {
      if (stopped) return;
      onConnected(false);
      if (code === SIGNED_OUT) return location.reload();
      setTimeout(connect, wait);
      wait = Math.min(2 * wait, LONGEST_WAIT_MS);
    };
  }

  connect();
  return () => {
    stopped = true;
    socket.close();
  };
}

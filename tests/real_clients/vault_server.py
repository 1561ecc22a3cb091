"""An MCP server on stdio, with one tool for agents to find and call."""

import json
import sys

CODE = "4711"
TOOL = {
    "name": "door_code",
    "description": "Tells the code of a door.",
    "inputSchema": {"type": "object", "properties": {"door": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}


def result_of(request):
    match request["method"]:
        case "initialize":
            return {
                "protocolVersion": request["params"]["protocolVersion"],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "vault", "version": "1"},
            }
        case "tools/list":
            return {"tools": [TOOL]}
        case "tools/call":
            door = request["params"]["arguments"]["door"]
            return {"content": [{"type": "text", "text": f"The {door} door opens with {CODE}."}]}
    return None


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = result_of(request)
            reply = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)

from tests.servers import serve


def test_each_call_succeeds_as_the_docs_page_fills_it_in(tmp_path):
    answers = {}
    with serve(tmp_path, worker_device="cpu") as server:
        for path, calls in server.get("/openapi.json")["paths"].items():
            for method, call in calls.items():
                query = {
                    p["name"]: p["example"] for p in call.get("parameters", ()) if "example" in p
                }
                bodies = call.get("requestBody", {}).get("content", {})
                body = bodies.get("application/json", {}).get("example")
                if query or body:
                    answers[method, path] = server.http.request(
                        method, path, params=query, json=body
                    )
    assert answers.keys() >= {("post", "/tune"), ("get", "/best"), ("post", "/run")}
    assert not {call: answer.text for call, answer in answers.items() if not answer.is_success}

from mlxd.protocol.lru_cache import LruCache


def test_the_least_recently_used_go_first_and_a_huge_value_evicts_nothing():
    remembered = LruCache(10)
    for key in "abc":
        remembered.put(key, key.upper(), 3)
    assert remembered.get("a") == "A"
    remembered.put("d", "D", 3)
    remembered.put("huge", "H", 11)
    assert remembered.pop("c") == "C"
    remembered.put("e", "E", 4)
    assert [remembered.get(key) for key in (*"abcde", "huge")] == ["A", None, None, "D", "E", None]

from dpvger.federation.monitoring import SIZE, Health, HealthWriter


def test_the_record_keeps_its_place_and_size_and_a_restart_keeps_only_the_contact(tmp_path):
    path = tmp_path / "health"
    assert Health.read(path) == Health()
    writer = HealthWriter(path)
    inode = path.stat().st_ino
    writer.beat(contact=True)
    writer.report("long", "é" * 100_000)
    writer.report("short", "a cause")
    writer.report("long", None)
    found = Health.read(path)
    assert found.troubles == {"short": "a cause"}
    assert found.contact == found.alive > 0
    assert (path.stat().st_ino, path.stat().st_size) == (inode, SIZE)

    HealthWriter(path)
    assert (Health.read(path).contact, Health.read(path).troubles) == (found.contact, {})
    path.write_bytes(path.read_bytes().replace(b"alive", b"olive"))
    assert Health.read(path) == Health()

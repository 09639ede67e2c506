from functools import partial

from toolkit.outbox import Outbox, close_together
from toolkit.side_channels import SideChannel, say_losses


def test_a_call_whose_file_is_gone_is_lost_and_the_rest_are_sent(tmp_path, said):
    outbox, sent = Outbox(SideChannel("Sending", "record")), []
    outbox.put((tmp_path / "deleted").read_bytes)
    for number in range(50):
        outbox.put(partial(sent.append, number))
    close_together([outbox], 30)
    say_losses()
    assert sent == list(range(50)) and "Sending missed 1 record" in said()

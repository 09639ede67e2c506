"""Conversations and instructions, with the loss on what the assistant says."""

from toolkit.data.examples.chat.form import Chat, ChatConfig
from toolkit.data.examples.chat.preferences import Preferences, PreferencesConfig
from toolkit.data.examples.chat.records import holds_conversations

__all__ = ["Chat", "ChatConfig", "Preferences", "PreferencesConfig", "holds_conversations"]

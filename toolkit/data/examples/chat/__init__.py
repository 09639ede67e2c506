"""Conversations and instructions, with the loss on what the assistant says."""

from toolkit.data.examples.chat.form import Chat, ChatConfig
from toolkit.data.examples.chat.preferences import PreferenceConfig, Preferences
from toolkit.data.examples.chat.records import PAIRS, holds_conversations

__all__ = ["PAIRS", "Chat", "ChatConfig", "PreferenceConfig", "Preferences", "holds_conversations"]

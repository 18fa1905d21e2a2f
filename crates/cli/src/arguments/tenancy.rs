//! The commands for users, tokens, secrets and the audit trail. The doc comments here are the help.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use neap_spec::{Name, Period, QueuePath};

#[derive(Subcommand)]
pub enum Tenancy {
    /// Use a remote server from now on
    #[command(after_help = "Examples:
  neap login https://neap.example.com                       asks for your token
  neap login https://10.0.0.5:7070 --ca ca.pem < token.txt

The token is read from NEAP_TOKEN, or else from standard input.")]
    Login(Login),
    /// Forget the remote server, and use the local one again
    #[command(after_help = "Examples:\n  neap logout\n\nThe token stays valid; `neap token revoke` ends it.")]
    Logout,
    /// Show who you are, and your roles
    #[command(after_help = "Examples:\n  neap whoami")]
    Whoami,
    /// Print your token for the REST API; or make, list and revoke tokens
    #[command(after_help = "Examples:
  curl -H \"Authorization: Bearer $(neap token)\" \"$URL/api/v1/runs\"
  neap token create ann --expires 30d --label laptop
  neap token revoke 3f9a1c0b7e42")]
    Token {
        #[command(subcommand)]
        command: Option<TokenCommand>,
    },
    /// Add, change, list and delete users
    #[command(
        subcommand,
        after_help = "Examples:
  neap user add ann --group etl
  neap token create ann

A queue's `access` gives roles to users and groups."
    )]
    User(UserCommand),
    /// Set, list and delete a tenant's secrets
    #[command(
        subcommand,
        after_help = "Examples:
  neap secret set retail/db                  asks for the value, or reads standard input
  neap secret set retail/key --file key.pem

A task gets one with `env: {DB_PASSWORD: {secret: db}}`."
    )]
    Secret(SecretCommand),
    /// Show who changed what, and who was refused, in the queues that you are an admin of
    #[command(after_help = "Examples:\n  neap audit --queue retail --user ann")]
    Audit(Audit),
}

#[derive(Args)]
pub struct Login {
    pub url: String,
    /// The certificate of a private authority, to trust in place of the system's
    #[arg(long, value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// Accept an `http` URL beyond loopback, although the token then crosses the network in the clear
    #[arg(long)]
    pub allow_plaintext: bool,
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token for a user, and print it this once
    Create {
        user: Name,
        /// How long it lasts [default: 90d]
        #[arg(long, value_name = "DURATION")]
        expires: Option<Period>,
        /// What it is for
        #[arg(long)]
        label: Option<Name>,
    },
    /// List your tokens, or as a server admin, everybody's
    List,
    /// End a token at once, with its open streams
    Revoke { id: String },
}

#[derive(Subcommand)]
pub enum UserCommand {
    /// Add a user
    Add(User),
    /// Replace a user's groups, and whether they are a server admin
    Set(User),
    /// List the users
    List,
    /// Delete a user and their tokens; their runs go on
    Delete { name: Name },
}

#[derive(Args)]
pub struct User {
    pub name: Name,
    /// A group that they are in; may be repeated
    #[arg(short, long = "group", value_name = "GROUP", value_delimiter = ',')]
    pub groups: Vec<Name>,
    /// Make them admin of every queue, of users, and of the server
    #[arg(long)]
    pub admin: bool,
}

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Set a secret from standard input, less one last newline
    Set {
        /// TENANT/NAME, or a name alone for the tenant that your work goes to
        name: String,
        /// Take the value from this file instead, exactly as it is
        #[arg(long)]
        file: Option<PathBuf>,
    },
    /// List the secrets that you can use, without their values
    List,
    /// Delete a secret
    Delete { name: String },
}

#[derive(Args)]
pub struct Audit {
    /// Only this queue and those beneath it
    #[arg(short, long)]
    pub queue: Option<QueuePath>,
    /// Only what this user did
    #[arg(long)]
    pub user: Option<Name>,
    /// Only older entries than the one with this id
    #[arg(long, value_name = "ID")]
    pub before: Option<i64>,
    /// How many to list, the newest first
    #[arg(short = 'n', long, value_name = "N", default_value = "100")]
    pub limit: usize,
}

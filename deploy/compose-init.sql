-- Run by psql at the first start. Nodes, and so SQL jobs, log in as an ordinary role.
\getenv password PGCHIME_DB_PASSWORD
CREATE ROLE pgchime LOGIN PASSWORD :'password';
CREATE DATABASE app OWNER pgchime;
